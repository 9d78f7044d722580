"""What confines child processes: namespaces, jails, cgroups and seccomp. Imports no driver."""
