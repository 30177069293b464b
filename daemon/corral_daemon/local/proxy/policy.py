from corral_daemon.policy.network import allowing_rule as allowing_rule
from corral_daemon.policy.network import forbidding_rule as forbidding_rule
