from corral_daemon.executor.interface import Environment as Environment
