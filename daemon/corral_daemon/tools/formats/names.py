from corral_daemon.tools.formats.plain import flat_names as flat_names
