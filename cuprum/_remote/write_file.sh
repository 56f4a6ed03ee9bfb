# shellcheck shell=sh
#
# The program of `Via.write_file`: it copies stdin to a temporary file beside the path $1, and then
# renames that. $2 is the mode in octal, or empty. cuprum never lets half an input end, so the rename
# is reached only with all of it. Whole-line comments and indentation are removed before it is sent.
set -e
target=$1 mode=$2
case $target in
\~/*) target=$HOME${target#?} ;;
[!/]*) target=./$target ;;
esac
# As with `>`, a symbolic link stays, and the file that it leads to is replaced.
[ ! -L "$target" ] || target=$(readlink -f "$target")
[ -f "$target" ] || [ ! -e "$target" ] || { echo "$1 is not a regular file" >&2; exit 1; }
# The name is chosen and the traps are set before the file exists, so a stop cannot come in between.
temporary=$(mktemp -u "${target%/*}/.cuprum-XXXXXXXXXX")
trap 'trap "" HUP INT QUIT TERM USR1 USR2; rm -f "$temporary"' EXIT
trap 'exit 1' HUP INT QUIT TERM USR1 USR2
# cat is in the background, since a shell runs no trap while it waits for a foreground command.
exec 3<&0
(umask 077 && set -C && exec cat <&3 >"$temporary") &
wait $!
if [ -e "$target" ]; then
    old=$(stat -c '%u %g %a' "$target" 2>/dev/null || stat -f '%u %g %Mp%Lp' "$target")
    # shellcheck disable=SC2086
    set -- $old
    chown -h "$1:$2" "$temporary" 2>/dev/null || chgrp -h "$2" "$temporary" 2>/dev/null || :
    mode=${mode:-$3}
fi
# "=rw" leaves out what the umask does, as for any new file.
chmod "${mode:-=rw}" "$temporary"
sync "$temporary"
mv -f "$temporary" "$target"
