from corral_daemon.policy.profile import Grant as Grant
