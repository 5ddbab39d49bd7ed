from skerry.cli.main import main

main()
