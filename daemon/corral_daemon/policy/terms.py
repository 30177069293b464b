from corral_daemon.orchestrator.approvals import Caller as Caller
