from job_submit.admin.cli import main

main()
