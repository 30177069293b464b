from corral_daemon.local.terminal.terminal import give_way as give_way
