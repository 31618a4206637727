"""`rljob report`: writes a self-contained HTML page with the curves and episodes of one or more runs."""
