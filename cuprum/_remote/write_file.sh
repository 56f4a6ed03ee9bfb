# shellcheck shell=sh disable=SC2046,SC2086
#
# The program of `Via.write_file`: it copies stdin to a temporary file near the path $1, and then
# renames that. $2 is the mode in octal, or empty. cuprum never lets half an input end, so the rename
# is reached only with all of it. Whole-line comments and indentation are removed before it is sent.
set -eC
target=$1 mode=$2 writer=''
case $target in
\~/*) target=$HOME${target#?} ;;
[!/]*) target=$PWD/$target ;;
esac
# As with `>`, a symbolic link stays, and the file that it leads to is replaced.
[ ! -L "$target" ] || target=$(readlink -f "$target")
[ -f "$target" ] || [ ! -e "$target" ] || { echo "$1 is not a regular file" >&2; exit 1; }
# The file is made in a folder that only we may enter. So nobody reads it before it has its mode, or
# puts a link in its place for chown to follow. The folder's name is chosen and the traps are set
# before it exists, so a stop cannot come in between.
folder=$(mktemp -u "${target%/*}/.cuprum-XXXXXX")
trap 'set +e; trap "" HUP INT QUIT TERM USR1 USR2; kill -KILL $writer 2>/dev/null; rm -rf "$folder"' EXIT
trap 'exit 1' HUP INT QUIT TERM USR1 USR2
mkdir -m 700 "$folder"
cd "$folder"
# cat is in the background, since a shell runs no trap while it waits for a foreground command.
exec 3<&0 4>new
cat <&3 >&4 &
writer=$!
wait $writer
writer=''
sync new
if [ -e "$target" ]; then
    set -- $(stat -c '%u %g %a' "$target" 2>/dev/null || stat -f '%u %g %Mp%Lp' "$target")
    # Only root can give a file away. A file that changes hands must lose its set-id bits.
    chown "$1:$2" new 2>/dev/null || { chgrp "$2" new 2>/dev/null || :; set -- "$1" "$2" $(printf %o $((0$3 & 0777))); }
    mode=${mode:-$3}
fi
[ -z "$mode" ] || chmod "$mode" new
mv -f new "$target"
