#!/bin/sh
echo "$GREETING from rank $MUSTER_NODE_RANK of $MUSTER_NUM_NODES. The head is at $MUSTER_HEAD_IP."
