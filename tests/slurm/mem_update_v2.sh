# Two jobs of test_lending_v2.py. After a minute, Slurm shrinks each to a tenth of what is booked for it.
set -eu
submit() { local name=$1 job_name=$2 mib=$3
  setpriv --reuid=games --regid=games --clear-groups sbatch -Q -J "$job_name" --comment="$name" --mem="$mib" \
    --stepmgr --mem-update=20@1 --wrap "until [ -e shrunk ]; do sleep 2; done; ./eat 20 0"; }

submit unchanged plain 300
submit lent "mark $TOKEN:m300n-100:lent" 100
sleep 60
until [ "$(squeue -h -O tres-alloc:80 | grep -Ec 'mem=(30|10)M')" = 2 ]; do sleep 1; done
# The plugin follows a shrink within a second.
sleep 2
touch shrunk
until [ -z "$(squeue -h)" ]; do sleep 1; done
squeue -h -t all -O comment,state | while read -r name state; do echo result "$name" "$state"; done
