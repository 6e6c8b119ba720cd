# The jobs of test_lending_v2.py, for a guest whose cluster is up. Prints "result NAME STATE PARTS OUTPUT" for each.
set -eu
submit() { local name=$1 parts=$2; shift 2
  setpriv --reuid=games --regid=games --clear-groups sbatch -Q -J "${parts:+mark $TOKEN}${parts:-plain}" --comment="$name" -o "$name.out" "$@"; }
await() { until "$@"; do sleep 1; done; }
ended() { [ -z "$(squeue -h "$@")" ]; }
holding() { echo "./eat $1 600 $2 & until [ -e $2 ]; do sleep 0.5; done"; }
cat >limits <<'END'
step=/sys/fs/cgroup$(sed 's|0::\(.*/step_[^/]*\).*|\1|' /proc/self/cgroup)
for file in user/memory.max user/memory.high ../memory.max ../memory.high; do read bytes <$step/$file; echo $((bytes >> 20)); done
END

submit borrows :m60n-15:lent --mem=15 --wrap "$(holding 35 held); srun true && kill \$!"
submit unmarked "" --mem=15 --wrap "./eat 25 0"
submit over :m20n-10:lent --mem=10 --wrap "./eat 30 0"
submit per_cpu :m30c-10:lent -n2 --mem-per-cpu=10 --wrap "sh limits; srun -n1 --exact sh limits"
submit edited :m60n-15:lent --mem=15 -H --wrap "sh limits"
submit rss :m60n-15:lent --mem=15 --wrap "ulimit -Hm"
edited=$(squeue -h -t PD -O jobid,reason | awk '/JobHeld/ {print $1}')
scontrol update JobId="$edited" MinMemoryNode=20; scontrol release "$edited"
await ended

suspended() { [ "$(squeue -h -t S | wc -l)" = 2 ]; }
submit unchanged "" --mem=340 --wrap "$(holding 40 unchanged); until [ -e paused ]; do sleep 1; done; kill \$!"
await test -e unchanged
submit waits :m100n-10:lent --mem=10 --wrap "./grow write 80 0"
submit cancelled :m101n-10:lent --mem=10 --wrap "./eat 80 0"
await suspended
scancel -n "mark $TOKEN:m101n-10:lent"
await ended -n "mark $TOKEN:m101n-10:lent"
touch paused
await ended

squeue -h -t all -O state,admin_comment:200,comment | while read -r state marker name _; do
  echo result "$name" "$state" "${marker#"$TOKEN"}" $(grep -x '[0-9]*' "$name.out")
done
