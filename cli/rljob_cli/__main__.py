from rljob_cli.app import main

main()
