rule_files: [../../deploy/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - series: calibrant_guarantee_state{instance="a", model_version="m1", guarantee="coverage", state="broken"}
        values: 0x4 1x30
      - series: calibrant_guarantee_state{instance="b", model_version="m1", guarantee="coverage", state="broken"}
        values: 0x4 1x30
      - series: calibrant_rows_dropped_total{instance="a"}
        values: 0x10 0+50x20
      - series: calibrant_requests_total{instance="a", route="/labels", status="200"}
        values: 0+90x30
      - series: calibrant_requests_total{instance="a", route="/labels", status="503"}
        values: 0+10x30
      - series: calibrant_requests_total{instance="a", route="/predict", status="200"}
        values: 0+99x30
      - series: calibrant_requests_total{instance="a", route="/predict", status="400"}
        values: 0+1x30
    alert_rule_test:
      - {eval_time: 3m, alertname: CalibrantGuaranteeBroken}
      - eval_time: 6m
        alertname: CalibrantGuaranteeBroken
        exp_alerts:
          - exp_labels: {severity: page, model_version: m1, guarantee: coverage, state: broken}
            exp_annotations: {summary: Labels show coverage broken for m1.}
      - {eval_time: 9m, alertname: CalibrantRowsDropped}
      - eval_time: 15m
        alertname: CalibrantRowsDropped
        exp_alerts:
          - exp_labels: {severity: page, instance: a}
            exp_annotations: {summary: a is answering rows that it cannot log.}
      - eval_time: 25m
        alertname: CalibrantRequestsRefused
        exp_alerts:
          - exp_labels: {severity: ticket, route: /labels}
            exp_annotations: {summary: Over 5% of calls to /labels fail.}
