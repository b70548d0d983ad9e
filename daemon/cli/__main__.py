from treadle.daemon.cli import main
from treadle.daemon.system.owner import stop_with_owner

if __name__ == "__main__":
    stop_with_owner()
    main()
