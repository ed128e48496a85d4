from autov_cli.cli import main

main()
