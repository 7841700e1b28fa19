from calibwb.cli.main import main

main()
