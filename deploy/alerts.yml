# Example rules for Prometheus. They take the scrape job to be named `calibrant`.
groups:
  - name: calibrant
    rules:
      - alert: CalibrantGuaranteeBroken
        expr: max without (instance) (calibrant_guarantee_state{state="broken"}) == 1
        labels: {severity: page}
        annotations:
          summary: "Labels show {{ $labels.guarantee }} broken for {{ $labels.model_version }}."

      - alert: CalibrantGuardTripped
        expr: calibrant_guard_tripped == 1
        for: 10m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.instance }} accepts no row, since the scores have drifted."

      - alert: CalibrantRowsDropped
        expr: increase(calibrant_rows_dropped_total[10m]) > 0
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.instance }} is answering rows that it cannot log."

      - alert: CalibrantStoreDown
        expr: calibrant_store_up == 0
        for: 2m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.instance }} cannot reach the store, so labels are refused."

      - alert: CalibrantReplicaDown
        expr: up{job="calibrant"} == 0
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.instance }} does not answer."

      - alert: CalibrantNotChecked
        expr: min without (instance) (calibrant_last_check_age_seconds) > 2 * 86400
        for: 1d
        labels: {severity: ticket}
        annotations:
          summary: "No recent rows of {{ $labels.model_version }} have been checked."

      - alert: CalibrantRequestsRefused
        expr: >-
          sum without (instance, status) (rate(calibrant_requests_total{route=~"/predict|/labels", status!="200"}[10m]))
          / sum without (instance, status) (rate(calibrant_requests_total[10m])) > 0.05
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: "Over 5% of calls to {{ $labels.route }} fail."

      - alert: CalibrantSlow
        expr: >-
          histogram_quantile(0.99, sum without (instance)
          (rate(calibrant_request_duration_seconds_bucket{route="/predict"}[10m]))) > 0.25
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: "One prediction in a hundred takes over 250 ms."
