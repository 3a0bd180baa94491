apiVersion: v2
name: apufleet
description: Fleet health for AMD Strix Halo, with an agent on each GPU node and collectors on PostgreSQL
type: application
version: 0.2.0
appVersion: "0.2.0"
kubeVersion: ">=1.25.0-0"
