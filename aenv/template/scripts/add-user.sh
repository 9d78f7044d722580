# shellcheck shell=bash
# Usage: add-user.sh NAME [ID]. Does what `useradd --create-home` does, in an image that may lack it.
# With an ID it yields to the image: it avoids that id, and leaves a home that exists as it is.
name=$1 taken=${2-} id=1000 shell=/bin/sh

append() {
    [[ -z $(tail -c 1 "$1") ]] || echo >>"$1"
    echo "$2" >>"$1"
}

[[ -s /etc/passwd ]] || echo root:x:0:0:root:/root:/bin/sh >/etc/passwd
[[ -s /etc/group ]] || echo root:x:0: >/etc/group
[[ ! -x /bin/bash ]] || shell=/bin/bash
while [[ $id == "$taken" ]] || grep -q "^[^:]*:[^:]*:$id:" /etc/passwd /etc/group; do
    id=$((id + 1))
done

group=$(awk -F: -v name="$name" '$1 == name { print $3; exit }' /etc/group)
if [[ -z $group ]]; then
    group=$id
    append /etc/group "$name:x:$group:"
    [[ ! -f /etc/gshadow ]] || append /etc/gshadow "$name:!::"
fi
append /etc/passwd "$name:x:$id:$group::/home/$name:$shell"
[[ ! -f /etc/shadow ]] || append /etc/shadow "$name:*::0:99999:7:::"

[[ -z $taken || ! (-e /home/$name || -L /home/$name) ]] || exit 0
mkdir -p "/home/$name"
# One by one, since busybox's `cp -n` skips all of a folder that exists.
shopt -s dotglob nullglob
for file in /etc/skel/*; do
    copy=/home/$name/${file##*/}
    [[ -e $copy || -L $copy ]] || cp -a "$file" "$copy"
done
chown -hR "$id:$group" "/home/$name"
