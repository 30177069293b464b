from corral_daemon.tools.formats.plain import Found as Found
