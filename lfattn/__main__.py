from lfattn.tools.cli import main

main()
