# For a scrape job named slurmfit.
groups:
  - name: slurmfit
    rules:
      - alert: SlurmfitDown
        expr: up{job="slurmfit"} == 0 or slurmfit_server_lag_seconds > 60
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "The server is down or hung, so jobs go in unchanged."
      - alert: SlurmfitGuardianDown
        expr: slurmfit_guardian_up == 0 and slurmfit_enforcing == 1
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "Capped jobs are not being extended. Start the guardian, or run slurmfit restore."
      - alert: SlurmfitOverBudget
        expr: slurmfit_harm_ratio > slurmfit_budget_ratio
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.kind }} is over its budget, so margins are wider. See slurmfit report."
      - alert: SlurmfitJournalUnwritable
        expr: slurmfit_journal_writable == 0
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "Decisions cannot be recorded, so no job is changed. Check the disk."
      - alert: SlurmfitStoreDown
        expr: slurmfit_store_up == 0 or slurmfit_journal_backlog_bytes > 1e8
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Records are not reaching the store. They wait in the journal."
      - alert: SlurmfitIngestLate
        expr: slurmfit_ingest_lag_seconds > 3600
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Ingest is not running. Capping stops once it is stale."
      - alert: SlurmfitSlow
        expr: histogram_quantile(0.99, rate(slurmfit_decision_seconds_bucket[10m])) > 0.01
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "Decisions are near the hook's deadline. Check the controller's load."
