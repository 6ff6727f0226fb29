from worldprobe.cli import main

main()
