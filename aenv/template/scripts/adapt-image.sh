# shellcheck shell=bash
# Gives an image what programs written for E2B expect, as far as that needs no network.
# Usage: adapt-image.sh [--no-sudo].

[[ -e /tmp || -L /tmp ]] || mkdir -m 1777 /tmp
[[ -e /code || -L /code ]] || mkdir -m 777 /code

# This takes effect if the image has sudo, or once a step installs it.
if [[ ${1-} != --no-sudo && ! -e /etc/sudoers.d/user ]]; then
    mkdir -p /etc/sudoers.d
    echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/user
    chmod 440 /etc/sudoers.d/user
fi

# Commands run in login shells, and the /etc/profile of most systems would replace the image's PATH.
if [[ -f /etc/profile ]] && ! grep -q aenv_path /etc/profile; then
    sed -i '1i aenv_path=$PATH # See /etc/profile.d/00-aenv-path.sh.' /etc/profile
    mkdir -p /etc/profile.d
    printf '%s\n' '# Keep the PATH that the image, the template or the caller chose.' \
        'PATH=${aenv_path:-$PATH}' 'unset aenv_path' >/etc/profile.d/00-aenv-path.sh
fi
