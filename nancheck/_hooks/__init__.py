"""Every way into torch. Hooks send events to the machine, and keep no state of the step."""
