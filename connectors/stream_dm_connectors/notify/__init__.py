"""Sinks that notify over HTTP: webhooks and Alertmanager. Neither holds up the run while its receiver is down."""
