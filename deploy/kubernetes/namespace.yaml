apiVersion: v1
kind: Namespace
metadata:
  name: aenv
  labels:
    pod-security.kubernetes.io/enforce: privileged
