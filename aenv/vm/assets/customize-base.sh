# shellcheck shell=sh
# Turns plain Debian into what programs written for E2B expect. Runs as root inside the new tree.

# Every command is `bash -l -c`, so the login files start no process, and keep the caller's PATH.
cat >/etc/profile <<'PROFILE'
export PATH LANG="${LANG:-C.UTF-8}"
if [ "${PS1-}" ] && [ "${BASH-}" ] && [ "$BASH" != /bin/sh ]; then
    . /etc/bash.bashrc
fi
for script in /etc/profile.d/*.sh; do
    if [ -r "$script" ]; then . "$script"; fi
done
unset script
PROFILE
cp /etc/skel/.profile /root/.profile
echo LANG=C.UTF-8 >/etc/default/locale
# Many scripts ask for this one by name.
echo 'en_US.UTF-8 UTF-8' >>/etc/locale.gen
locale-gen

useradd --uid 1000 --user-group --groups sudo --create-home --shell /bin/bash user
printf '%s\n' 'Defaults !fqdn' 'user ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/user
chmod 440 /etc/sudoers.d/user
mkdir /code /.aenv
chown -R user:user /code /usr/local

# A sandbox is its own virtual environment. An upgrade of Python puts the marker back.
rm /usr/lib/python3*/EXTERNALLY-MANAGED
cat >/etc/pip.conf <<'PIP'
[global]
break-system-packages = true
root-user-action = ignore
PIP

cat >/etc/hosts <<'HOSTS'
127.0.0.1 localhost
::1 localhost ip6-localhost ip6-loopback
HOSTS

# The logs name the mirror that this host used.
find /var/log -type f -exec truncate --size=0 {} +
