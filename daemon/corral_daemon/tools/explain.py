from corral_daemon.tools.plan import explain as explain
