# The jobs of test_lending_v2.py, for a guest whose cluster is up. Prints "result NAME STATE PARTS OUTPUT" for each.
set -eu
submit() { local name=$1 parts=$2; shift 2
  setpriv --reuid=games --regid=games --clear-groups sbatch -Q -J "${parts:+mark $TOKEN}${parts:-plain}" --comment="$name" -o "$name.out" "$@"; }
await() { until "$@"; do sleep 1; done; }
ended() { [ -z "$(squeue -h "$@")" ]; }
holding() { echo "$EAT $1 600 $2 & until [ -e $2 ]; do sleep 0.5; done"; }
cat >limits <<'END'
step=/sys/fs/cgroup$(sed 's|0::\(.*/step_[^/]*\).*|\1|' /proc/self/cgroup)
for file in user/memory.max user/memory.high ../memory.max ../memory.high; do read bytes <$step/$file; echo $((bytes >> 20)); done
END

submit borrows :m60n-15:lent --mem=15 --wrap "$(holding 35 held); srun true && kill \$!"
submit unmarked "" --mem=15 --wrap "$EAT 25 0"
submit over :m20n-10:lent --mem=10 --wrap "$EAT 30 0"
submit per_cpu :m30c-10:lent -n2 --mem-per-cpu=10 --wrap "sh limits; srun -n1 --exact sh limits"
submit edited :m60n-15:lent --mem=15 -H --wrap "sh limits"
submit score :m60n-30:lent --mem=30 --wrap "echo 0 >/proc/self/oom_score_adj; cat /proc/self/oom_score_adj"
submit many :m60n-15:lent --mem=15 --wrap "$(holding 9 one); $(holding 9 two); for i in \$(seq 60); do grep -qx 1000 /proc/self/oom_score_adj || sleep 0.5; done; cat /proc/self/oom_score_adj"
edited=$(squeue -h -t PD -O jobid,reason | awk '/JobHeld/ {print $1}')
scontrol update JobId="$edited" MinMemoryNode=20; scontrol release "$edited"
await ended

# Both neighbours are larger than the borrower ever gets.
waiting="until [ -e evicted ]; do sleep 1; done; kill \$!"
submit unchanged "" --mem=55 --wrap "$(holding 40 unchanged); $waiting"
submit within :m100n-55:lent --mem=55 --wrap "$(holding 40 within); $waiting"
await test -e unchanged -a -e within
submit evicted :m100n-10:lent --mem=10 --wrap "$EAT 70 0"
await ended -n "mark $TOKEN:m100n-10:lent"
touch evicted
await ended

squeue -h -t all -O comment,state,admin_comment:200 | while read -r name state marker; do
  echo result "$name" "$state" "${marker#"$TOKEN"}" $(grep -x '[0-9]*' "$name.out")
done
