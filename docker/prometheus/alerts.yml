# docs/operations.md says what to do about each.
groups:
  - name: demur
    rules:
      - alert: DemurDown
        # Where targets are discovered, as on Kubernetes, the last one takes `up` with it.
        expr: up{job="demur"} == 0 or absent(up{job="demur"})
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ with $labels.instance }}{{ . }} cannot be scraped{{ else }}No replica exists{{ end }}

      - alert: DemurWorkersDying
        expr: sum by (instance) (increase(demur_worker_replacements_total[15m])) > 2.5
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps having to replace its workers"

      - alert: DemurErrors
        expr: |
          sum(rate(demur_requests_total{status="500"}[5m]))
            / sum(rate(demur_requests_total{route=~".*(predict|infer).*"}[5m])) > 0.01
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Over 1% of requests fail inside the service

      - alert: DemurOverloaded
        expr: |
          sum(rate(demur_requests_total{route=~".*(predict|infer).*", status="503"}[5m]))
            / sum(rate(demur_requests_total{route=~".*(predict|infer).*"}[5m])) > 0.01
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Over 1% of requests are refused for lack of room

      - alert: DemurSlow
        expr: |
          histogram_quantile(0.95,
            sum by (model, le) (rate(demur_stage_seconds_bucket{stage="total"}[5m]))) > 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of {{ $labels.model }}'s answers take more than a second"

      - alert: DemurBundleRejected
        expr: max by (model) (demur_bundle_rejected) == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The bundle on disk for {{ $labels.model }} cannot be served"

      # For the two least familiar bands: the images seen, and the most that calibration allows.
      # Each replica brings its own allowance, also after it has gone. The short window sees a
      # sudden change in heavy traffic, and the long one gathers enough images in light traffic.
      - record: demur:unusual_images
        labels: {window: 5m}
        expr: sum by (model, up_to) (increase(demur_familiarity_total{up_to=~"0.01|0.1"}[5m]))
      - record: demur:unusual_images_allowed
        labels: {window: 5m}
        expr: |
          sum by (model, up_to) (
            last_over_time(demur_familiarity_allowed[5m]) * ignoring (up_to) group_left
              sum without (up_to) (increase(demur_familiarity_total[5m])))
      - record: demur:unusual_images
        labels: {window: 6h}
        expr: sum by (model, up_to) (increase(demur_familiarity_total{up_to=~"0.01|0.1"}[6h]))
      - record: demur:unusual_images_allowed
        labels: {window: 6h}
        expr: |
          sum by (model, up_to) (
            last_over_time(demur_familiarity_allowed[6h]) * ignoring (up_to) group_left
              sum without (up_to) (increase(demur_familiarity_total[6h])))

      # Four standard deviations and ten images allow for chance in the traffic itself.
      - alert: DemurDrift
        expr: |
          count by (model) (demur:unusual_images
            > demur:unusual_images_allowed + 4 * sqrt(demur:unusual_images_allowed) + 10)
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }}'s images are unlike those that it was calibrated on"
