from corral_daemon.tools.results import image_item as image_item
