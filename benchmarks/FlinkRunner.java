import java.io.FileReader;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Properties;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.table.api.TableEnvironment;
import org.apache.flink.table.api.TableResult;

/**
 * Runs jobs one after another in this JVM, and prints the wall and CPU seconds of each.
 *
 * <p>The arguments are a file of settings, then a file for each job: SQL statements between NUL characters, of which
 * the last is an INSERT. Planning and starting the cluster are not counted.
 */
public class FlinkRunner {
    public static void main(String[] arguments) throws Exception {
        Properties properties = new Properties();
        properties.load(new FileReader(arguments[0]));
        Configuration settings = new Configuration();
        properties.forEach((name, value) -> settings.setString((String) name, (String) value));

        for (int job = 1; job < arguments.length; job++) {
            TableEnvironment tables = TableEnvironment.create(settings);
            TableResult result = null;
            for (String statement : Files.readString(Path.of(arguments[job])).split("\0")) {
                result = tables.executeSql(statement);
            }
            double cpu = cpuSeconds();
            long millis = result.getJobClient().get().getJobExecutionResult().get().getNetRuntime();
            System.out.println(millis / 1e3 + " " + (cpuSeconds() - cpu));
        }
        System.exit(0);
    }

    private static double cpuSeconds() {
        return ProcessHandle.current().info().totalCpuDuration().get().toMillis() / 1e3;
    }
}
