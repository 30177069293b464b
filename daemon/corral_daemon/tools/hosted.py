from corral_daemon.tools.plan import hosted_tools as hosted_tools
