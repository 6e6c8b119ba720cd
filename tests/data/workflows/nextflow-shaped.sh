#!/bin/bash
#SBATCH -J nf-QC_CHECKSUM_(@TAG@)
#SBATCH -o .command.log
#SBATCH --no-requeue
#SBATCH --signal B:USR2@30
#SBATCH -t 02:00:00
#SBATCH --mem 8192M
# NEXTFLOW TASK: QC:CHECKSUM (@TAG@)

# Nextflow did not write this. It has the directives of Nextflow's .command.run and, like that, keeps the task's
# commands in a second file, stops them at USR2 and leaves their exit status in .exitcode.
trap 'printf %d $? >.exitcode' EXIT
trap 'kill $task' TERM INT USR2
bash -ue .command.sh >.command.out 2>.command.err &
task=$!
wait $task
