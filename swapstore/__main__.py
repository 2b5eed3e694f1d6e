from swapstore.cli import main

main()
