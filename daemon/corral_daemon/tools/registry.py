from corral_daemon.tools.plan import Registry as Registry
