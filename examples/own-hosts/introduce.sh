#!/bin/sh
echo "$(hostname) is rank $MUSTER_NODE_RANK of $MUSTER_NUM_NODES, and the head is at $MUSTER_HEAD_IP."
