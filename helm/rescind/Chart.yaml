apiVersion: v2
name: rescind
description: Stop or redirect a running agent, and get a true receipt of what it had already done.
type: application
version: 0.1.0
appVersion: 0.1.0
# The gate's preStop hook is a native sleep.
kubeVersion: ">=1.30.0-0"
