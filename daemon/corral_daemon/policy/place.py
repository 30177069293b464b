from corral_daemon.policy.paths import PathContext

Place = PathContext
