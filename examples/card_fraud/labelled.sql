-- A backtest on an export whose payments are already labelled. Each label is treated as unknown for a week.
-- stream-dm run labelled.sql --from payments=export.csv --report report.html

CREATE STREAM payments (
  id BIGINT, card TEXT, terminal TEXT, amount DOUBLE, is_fraud BOOLEAN, ts TIMESTAMP,
  WATERMARK FOR ts AS ts - INTERVAL '2' SECOND
) FROM 'payments.csv';

CREATE VIEW features AS
SELECT *,
  -- Is this payment like the card's others, and has the card's habit changed of late?
  amount / avg(amount) OVER card_month AS vs_usual,
  (amount - avg(amount) OVER card_month) / stddev(amount) OVER card_month AS deviations,
  avg(amount) OVER card_week / avg(amount) OVER card_month AS week_vs_usual,
  max(amount) OVER card_week / avg(amount) OVER card_month AS peak_vs_usual,
  count(*) OVER card_day AS payments_today,
  -- What is known of the card and the terminal? A frame that reads the label must end a week ago.
  count(*) FILTER (is_fraud) OVER card_known AS card_frauds,
  avg(is_fraud::INT) OVER terminal_known_week AS terminal_risk_week,
  avg(is_fraud::INT) OVER terminal_known AS terminal_risk_month,
  last(is_fraud) OVER terminal_known AS terminal_last_label,
  epoch(ts) - min(epoch(ts)) FILTER (is_fraud) OVER terminal_known AS since_first_fraud
FROM payments
WINDOW
  card_day   AS (PARTITION BY card ORDER BY ts RANGE INTERVAL '1' DAY PRECEDING),
  card_week  AS (PARTITION BY card ORDER BY ts RANGE INTERVAL '7' DAY PRECEDING EXCLUDE CURRENT ROW),
  card_month AS (PARTITION BY card ORDER BY ts RANGE INTERVAL '30' DAY PRECEDING EXCLUDE CURRENT ROW),
  card_known AS (
    PARTITION BY card ORDER BY ts RANGE BETWEEN INTERVAL '14' DAY PRECEDING AND INTERVAL '7' DAY PRECEDING),
  terminal_known_week AS (
    PARTITION BY terminal ORDER BY ts RANGE BETWEEN INTERVAL '14' DAY PRECEDING AND INTERVAL '7' DAY PRECEDING),
  terminal_known AS (
    PARTITION BY terminal ORDER BY ts RANGE BETWEEN INTERVAL '37' DAY PRECEDING AND INTERVAL '7' DAY PRECEDING);

CREATE MODEL fraud ON features
USING gradient_boosting()
FEATURES (amount, vs_usual, deviations, week_vs_usual, peak_vs_usual, payments_today,
          card_frauds, terminal_risk_week, terminal_risk_month, terminal_last_label, since_first_fraud)
LABEL is_fraud AFTER INTERVAL '7' DAY;

CREATE ALERT likely_fraud INTO 'alerts.jsonl' AS
SELECT id, card, terminal, amount, probability, reasons FROM fraud WHERE probability > 0.5;
