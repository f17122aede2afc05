-- case: filter and projection
SELECT id, upper(k) AS name, x * 2 + n AS y FROM s WHERE x > 40 AND k <> 'b';

-- case: dividing by zero gives NULL
SELECT id, x / n AS ratio, id // n AS whole, id % n AS rest FROM s;

-- case: views
CREATE VIEW big AS SELECT * EXCLUDE (g) FROM s WHERE x > 50;
CREATE VIEW named AS SELECT id, coalesce(k, 'none') AS k, hour(ts) AS h FROM big;
SELECT * FROM named WHERE k LIKE '%a%';
