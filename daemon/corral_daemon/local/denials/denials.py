from corral_daemon.policy.denial import MAX_DENIALS as MAX_DENIALS
