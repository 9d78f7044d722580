# shellcheck shell=bash
# Waits until systemd has started all that it can. As in a container, some units may have failed.
if [[ ! -x /usr/lib/systemd/systemd && ! -x /lib/systemd/systemd ]]; then
    echo 'the image has no systemd in /usr/lib/systemd or /lib/systemd' >&2
    exit 1
fi
until [[ $(systemctl is-system-running 2>/dev/null) =~ ^(running|degraded)$ ]]; do
    /.aenv/bin/sleep 0.2
done
