"""Builds the Grafana dashboard. `make generate` writes it into the Helm chart."""

DATASOURCE = {"type": "prometheus", "uid": "${datasource}"}
JOB_SELECTOR = 'namespace="$namespace", rljob="$rljob"'


def gauge(metric, by=""):
    """Returns a query for a metric's value, aggregated over attempts and operator pods so that lines span restarts."""
    return f"max by ({by or 'rljob'}) (rljob_{metric}{{{JOB_SELECTOR}}})"


def rate(metric, by="rljob"):
    """Returns a query for a counter's rate. A step can take minutes, so the viewer chooses the window."""
    return f"sum by ({by}) (rate(rljob_training_{metric}{{{JOB_SELECTOR}}}[$window]))"


STEP_TIME = rate("step_duration_seconds_sum")
# Each panel is a title, a unit, a query and a legend.
STATS = [
    ("Phase", "none", gauge("job_phase", "phase"), "{{phase}}"),
    ("Progress", "percentunit", f"{gauge('job_step')} / {gauge('job_planned_steps')}", ""),
    ("Time left", "s", f"({gauge('job_planned_steps')} - {gauge('job_step')}) * {gauge('job_mean_step_seconds')}", ""),
    ("Unsaved steps", "none", f"{gauge('job_step')} - {gauge('job_saved_step')}", ""),
    ("Restarts", "none", gauge("job_restarts_total"), ""),
    ("GPU-hours", "none", f"{gauge('job_gpu_seconds_total')} / 3600", ""),
]
CURVES = [
    ("Reward", "none", gauge("training_reward", "environment, split"), "{{environment}} {{split}}"),
    ("Groups without signal", "percentunit", gauge("training_no_signal_ratio"), "share"),
    ("Warning conditions", "none", gauge("job_condition", "condition"), "{{condition}}"),
    (
        "Time in a step",
        "s",
        f"{rate('part_seconds_total', 'part')} / on () group_left {rate('step_duration_seconds_count')}",
        "{{part}}",
    ),
    ("Idle", "percentunit", f"{rate('idle_seconds_total', 'role')} / on () group_left {STEP_TIME}", "{{role}}"),
    ("Tokens or transitions per second", "short", f"{rate('tokens_total')} + {rate('transitions_total')}", "sampled"),
    ("Episodes per second", "short", f"{rate('episodes_total', 'stop_reason')} > 0", "{{stop_reason}}"),
    (
        "Faults",
        "percentunit",
        f"{rate('episode_faults_total', 'environment')} / {rate('episodes_total', 'environment')}",
        "{{environment}}",
    ),
    ("Staleness", "none", gauge("training_staleness"), "updates"),
    ("Mismatch", "none", gauge("training_mismatch"), "engines to trainer"),
    ("Entropy", "none", gauge("training_entropy"), "entropy"),
    ("Gradient norm", "none", gauge("training_gradient_norm"), "norm"),
    ("KV cache used", "percentunit", gauge("training_cache_used_ratio"), "share"),
    ("Prompt tokens found in the cache", "percentunit", gauge("training_prefix_hit_ratio"), "share"),
    ("Preemptions per second", "short", rate("preemptions_total"), "requests"),
    ("All jobs", "none", "max by (phase) (rljob_operator_jobs) > 0", "{{phase}}"),
    ("Operator errors per second", "none", "sum(rate(rljob_operator_reconcile_errors_total[$window]))", "errors"),
    (
        "Operator status writes per second",
        "none",
        "sum(rate(rljob_operator_status_writes_total[$window]))",
        "writes",
    ),
]


def _panel(kind, grid_position, title, unit, query, legend):
    """Returns one panel. `grid_position` is its x, y, width and height."""
    is_stat = kind == "stat"
    target = {"refId": "A", "expr": query, "legendFormat": legend, "instant": is_stat, "range": not is_stat}
    text_mode = "name" if legend else "value"
    return {
        "type": kind,
        "title": title,
        "datasource": DATASOURCE,
        "gridPos": dict(zip("xywh", grid_position, strict=True)),
        "fieldConfig": {"defaults": {"unit": unit}, "overrides": []},
        "options": {"colorMode": "none", "textMode": text_mode} if is_stat else {},
        "targets": [target],
    }


def _label_variable(name, query):
    """Returns a dashboard variable whose options are the values of the label `name`."""
    return {
        "type": "query",
        "name": name,
        "datasource": DATASOURCE,
        "query": f"label_values({query}, {name})",
        "refresh": 2,
        "sort": 1,
    }


def dashboard():
    """Returns the dashboard's JSON model."""
    panels = [_panel("stat", (4 * column, 0, 4, 4), *stat) for column, stat in enumerate(STATS)]
    for index, curve in enumerate(CURVES):
        row, column = divmod(index, 3)
        panels.append(_panel("timeseries", (8 * column, 4 + 8 * row, 8, 8), *curve))
    variables = [
        {"type": "datasource", "name": "datasource", "query": "prometheus"},
        _label_variable("namespace", "rljob_job_step"),
        _label_variable("rljob", 'rljob_job_step{namespace="$namespace"}'),
        {"type": "interval", "name": "window", "query": "5m,15m,1h,6h", "current": {"text": "15m", "value": "15m"}},
    ]
    return {
        "uid": "rljob",
        "title": "RLJob",
        "schemaVersion": 39,
        "graphTooltip": 1,
        "refresh": "30s",
        "time": {"from": "now-6h", "to": "now"},
        "templating": {"list": variables},
        "panels": [{"id": number, **panel} for number, panel in enumerate(panels, 1)],
    }
