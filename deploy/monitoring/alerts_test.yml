rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - { series: slurmfit_guardian_up, values: "1 1 0x30" }
      - { series: slurmfit_enforcing, values: "1x32" }
      - { series: 'slurmfit_harm_ratio{kind="killed"}', values: "0.006x32" }
      - { series: 'slurmfit_budget_ratio{kind="killed"}', values: "0.005x32" }
      - { series: 'slurmfit_harm_ratio{kind="extended"}', values: "0.2x32" }
      - { series: 'slurmfit_budget_ratio{kind="extended"}', values: "0.3x32" }
    alert_rule_test:
      - { eval_time: 1m, alertname: SlurmfitGuardianDown, exp_alerts: [] }
      - eval_time: 5m
        alertname: SlurmfitGuardianDown
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: Capped jobs are not being extended. Start the guardian, or run slurmfit restore.
      - eval_time: 20m
        alertname: SlurmfitOverBudget
        exp_alerts:
          - exp_labels: { severity: warning, kind: killed }
            exp_annotations:
              summary: killed is over its budget, so margins are wider. See slurmfit report.
