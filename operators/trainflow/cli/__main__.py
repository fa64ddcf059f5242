from trainflow.cli import main

main()
