# Fails once for each new record, and again every 15 minutes, so that an event always holds the last few.
# shellcheck shell=bash
[[ -s /dev/termination-log ]] || exit 0
records=$(</dev/termination-log) said=/.muster/announced
printf -v now '%(%s)T' -1
stamp="$((now / 900)) ${#records}"
[[ -f $said && $(<$said) == "$stamp" ]] && exit 0
echo "$stamp" >$said || exit 0
((${#records} < 800)) || records=${records: -800}
echo "Nothing is wrong. This event keeps how muster's jobs ended, in case the pod is deleted. $records"
exit 1
