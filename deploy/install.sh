#!/bin/bash
# Install this checkout as a systemd service, or upgrade to it: deploy/install.sh [--no-start]
set -euo pipefail
cd "$(dirname "$(readlink -f "$0")")/.."
PATH=$PATH:/usr/local/bin:/usr/sbin:/sbin

releases=/opt/aenv

say() { echo "install: $*" >&2; }
die() { say "$@" && exit 1; }

install_system_packages() {
    local packages
    mapfile -t packages <deploy/packages.txt
    # One broken third-party source fails the update, yet need not fail the install.
    apt-get update -qq || true
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends --no-upgrade \
        -o DPkg::Lock::Timeout=300 "${packages[@]}" gcc libc6-dev python3-venv
}

# Into a new folder each time, so that a running node keeps its code, even if this fails.
install_release() {
    release=$(mktemp --directory "$releases/$(date +%F).XXXX")
    trap 'rm -rf "$release"' EXIT
    chmod 755 "$release"
    /usr/bin/python3 -m venv "$release"
    # As a variable, the pins also reach the environment in which pip builds. It splits at spaces.
    PIP_CONSTRAINT=file://${PWD// /%20}/pins.txt "$release/bin/pip" install --quiet .
    with_service_variables "$release/bin/aenv" setup
    trap - EXIT
    ln --symbolic --force "$release/bin/aenv" /usr/local/bin/aenv
}

install_service() {
    mkdir -p /etc/aenv
    [[ -e /etc/aenv/config.toml ]] ||
        echo "# \`aenv config\` prints every setting." >/etc/aenv/config.toml
    [[ -e /etc/aenv/environment ]] ||
        install --mode=600 <(echo '# NAME=VALUE, such as AWS_ACCESS_KEY_ID.') /etc/aenv/environment
    install --mode=644 deploy/aenv.service /etc/systemd/system/
    systemctl enable --quiet aenv
}

# The file is in systemd's syntax and not the shell's, so only systemd may read it.
with_service_variables() {
    if [[ -d /run/systemd/system && -e /etc/aenv/environment ]]; then
        systemd-run --quiet --pipe --wait --collect \
            --property=EnvironmentFile=/etc/aenv/environment "$@"
    else
        "$@"
    fi
}

remove_older_releases() {
    find "$releases" -mindepth 1 -maxdepth 1 -name '????-??-??.????' ! -path "$release" \
        -exec rm -rf {} +
}

wait_for_node() {
    local invocation log deadline=$((SECONDS + 120))
    invocation=$(systemctl show --property=InvocationID --value aenv)
    log=(journalctl --quiet --output=cat "_SYSTEMD_INVOCATION_ID=$invocation")
    while ((SECONDS < deadline)); do
        sleep 1
        if ! systemctl is-active --quiet aenv; then
            "${log[@]}" >&2
            die "the node did not start; fix that, and run \`systemctl restart aenv\`"
        elif [[ $("${log[@]}") == *" is ready on "* ]]; then
            say "the node is ready; try \`sudo aenv doctor\`, and \`eval \"\$(sudo aenv env)\"\`"
            return
        fi
    done
    # A slow first boot, or a log_level that hides the line.
    say "the node runs, but has not logged that it is ready; see \`journalctl -u aenv\`"
}

[[ $* == '' || $* == --no-start ]] || { echo 'usage: deploy/install.sh [--no-start]' >&2 && exit 2; }
((EUID == 0)) || die "this installs packages and a service: run it with sudo"
command -v apt-get >/dev/null || die "this needs Debian 12 or later, or Ubuntu 24.04 or later"
command -v systemctl >/dev/null || die "this needs systemd; for a container, see deploy/Dockerfile"
[[ $* == --no-start || -d /run/systemd/system ]] || die "systemd is not running; add --no-start"
umask 022

mkdir -p "$releases"
exec {lock}<"$releases"
flock "$lock"

install_system_packages
say "installing into $releases"
install_release
install_service
if [[ $* == --no-start ]]; then
    say "done; \`systemctl restart aenv\` starts the node"
else
    say "starting the node; one that is running first saves its sandboxes, which then resume"
    systemctl restart aenv
    wait_for_node
    remove_older_releases # Only now: if this one does not start, they are the way back.
fi
