from corral_daemon.tools.results import check_call_id as check_call_id
from corral_daemon.tools.results import result_of as result_of
from corral_daemon.tools.results import size_of as size_of
from corral_daemon.tools.results import unsupported as unsupported
