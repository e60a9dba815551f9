"""Tables as people save them, cut into windows."""
