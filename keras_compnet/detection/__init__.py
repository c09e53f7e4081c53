"""Finds objects in whole frames: a dense head proposes boxes, and the compositional head checks each one."""
