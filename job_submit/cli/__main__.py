from job_submit.cli.main import main

main()
